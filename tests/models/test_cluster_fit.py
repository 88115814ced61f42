"k-means against scikit-learn's."
import torch
from helpers import make_images
from sklearn.cluster import KMeans

from fastdiffusion.models.clusters import Clusters, compute_thumbnails


def test_cluster_inertia_matches_scikit_learn():
    thumbnails, clusters = compute_thumbnails(make_images(500, 3, 20, 13) / 255), Clusters(8, 3)
    clusters.fit(thumbnails, 8)
    inertia = torch.cdist(thumbnails, clusters.centres).min(1).values.square().sum()
    assert inertia < 1.1 * KMeans(8, random_state=0).fit(thumbnails).inertia_
