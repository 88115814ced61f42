"The architecture, and the README's code."
import ast
import graphlib
import multiprocessing
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
# A package imports only from itself and from earlier rows. Those of one row do not import each other.
LAYERS = [['utils'], ['io'], ['visualization'], ['core'], ['samples'], ['process', 'encoders'],
          ['conditions', 'models'], ['diffusion'], ['data', 'sampling', 'evaluation'], ['serialization'], ['training'],
          ['sampler'], ['learner'], ['cli'], ['all', '__main__']]


def find_imports():
    "The library modules that each module imports: anywhere in its code, under `TYPE_CHECKING` or by `import_module`."
    files = {'.'.join(file.relative_to(ROOT).with_suffix('').parts): file
             for file in ROOT.glob('fastdiffusion/**/*.py')}
    del files['fastdiffusion._modidx'], files['fastdiffusion.__init__']  # `load_export` is pickle's way in, at the top
    imports = {}
    for module, file in files.items():
        names = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import): names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = module.split('.')[:-node.level] if node.level else []
                base = '.'.join([*package, *filter(None, [node.module])])
                names |= {base, *(f'{base}.{alias.name}' for alias in node.names)}
            elif isinstance(node, ast.Call) and getattr(node.func, 'id', '') == 'import_module':
                names.add(getattr(node.args[0], 'value', ''))
        imports[module] = names & files.keys()
    return imports


def test_imports_point_to_lower_layers():
    rows = {package: index for index, row in enumerate(LAYERS) for package in row}
    pairs = {(module.split('.')[1], name.split('.')[1]) for module, names in find_imports().items() for name in names}
    assert len(pairs) > 50
    assert not {(importer, imported) for importer, imported in pairs
                if importer != imported and rows[imported] >= rows[importer]}


def test_imports_form_no_cycle():
    imports = find_imports()
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()


@pytest.mark.parametrize('workers', ['fork', 'spawn'])
def test_readme_runs(image_directory, workers):
    "At reduced size."
    blocks, names = re.findall(r'```python\n(.*?)```', (ROOT / 'README.md').read_text(),
                               re.S), dict(path=image_directory)
    for block in blocks:
        for full, small in ('seconds=60', 'seconds=1'), ('dim=216', 'dim=8'), ('bs=128', 'bs=16'), ('cos(10', 'cos(1'):
            block = block.replace(full, small)
        multiprocessing.set_start_method(workers, force=True)
        try: exec(block, names)
        finally: multiprocessing.set_start_method(None, force=True)
    assert len(blocks) == 2
    assert Path('model/model.safetensors').exists()
    assert plt.get_fignums()
