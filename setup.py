"Packaging. The metadata stands in settings.ini."
from configparser import ConfigParser

from setuptools import find_packages, setup

parser = ConfigParser(delimiters=['='])
parser.read('settings.ini', encoding='utf-8')
settings = parser['DEFAULT']

setup(
    **{key: settings[key] for key in ('version', 'description', 'author')},
    license_expression=settings['license'],
    keywords=settings['keywords'].split(),
    python_requires=f'>={settings["min_python"]}',
    packages=find_packages(include=['fastdiffusion*']),
    install_requires=settings['requirements'].split(),
    extras_require={key.removesuffix('_requirements'): value.split()
                    for key, value in settings.items() if key.endswith('_requirements')},
    entry_points={'console_scripts': settings['console_scripts'].split(),
                  'nbdev': ['fastdiffusion=fastdiffusion._modidx:d']},
)
