"""Data as people have it, and data that is wrong."""

import gzip
import io
import random
import shutil
import struct
import zipfile

import numpy as np
import pytest

from helpers import code_blocks
from helpers import gap
from helpers import idx
from helpers import ROOT
import input_pipeline
from support import formats, InputError, standardise


@pytest.fixture
def arrays(tiny):
  with np.load(tiny) as file:
    return dict(file)


def contents(dataset):
  return [(x.images, x.labels) for x in input_pipeline.load(str(dataset))]


def write_idx(folder, arrays, *patterns):
  for name, stem in standardise.PARTS.items():
    for pattern in patterns:
      path = folder / pattern.format(
        s=stem, e=stem.replace('t10k', 'test'), n=arrays[name].ndim
      )
      path.parent.mkdir(parents=True, exist_ok=True)
      body = idx(arrays[name])
      path.write_bytes(gzip.compress(body) if path.suffix == '.gz' else body)


def write_npz(folder, arrays, prefix, change):
  np.savez(
    folder / 'd.npz',
    **{
      name: change(x) if name.startswith(prefix) else x
      for name, x in arrays.items()
    },
  )
  return folder / 'd.npz'


def write_each(folder, arrays, pattern):
  """Writes an .npz file per array, as Kuzushiji-49 has them."""
  folder.mkdir(exist_ok=True)
  for name, x in arrays.items():
    kind = 'imgs' if name[0] == 'x' else 'labels'
    with (folder / pattern.format(name[2:], kind)).open('wb') as file:
      np.savez_compressed(file, x)


def as_medmnist(arrays):
  named = {}
  for split in 'train', 'test':
    named[f'{split}_images'] = arrays[f'x_{split}']
    named[f'{split}_labels'] = arrays[f'y_{split}'][:, None]
  return named | {'val_images': arrays['x_test'][:5], 'val_labels': [[1]] * 5}


def backwards(arrays):
  return {name: x[::-1] for name, x in arrays.items()}


def test_sample_is_the_start_of_mnist():
  original = ROOT.parent / 'shared' / 'mnist'
  if not original.exists():
    pytest.skip('needs the original MNIST files in ../shared/mnist')
  whole = contents(original)
  assert [len(labels) for _, labels in whole] == [60_000, 10_000]
  start = [(x[: len(x) // 10], y[: len(y) // 10]) for x, y in whole]
  assert gap(contents('sample'), start) == 0


@pytest.mark.parametrize(
  'patterns',
  [
    ['{s}-idx{n}-ubyte.gz'],  # The original, and Debian's.
    ['MNIST/raw/{s}-idx{n}-ubyte', 'MNIST/raw/{s}-idx{n}-ubyte.gz'],
    ['{s}.idx{n}-ubyte', '{s}-idx{n}-ubyte/{s}-idx{n}-ubyte'],  # Kaggle's.
    ['gzip/emnist-digits-{e}-idx{n}-ubyte.gz'],
  ],
)
def test_idx_layouts(tmp_path, monkeypatch, tiny, arrays, patterns):
  monkeypatch.setenv('HOME', str(tmp_path))
  write_idx(tmp_path / 'my data', arrays, *patterns)
  (tmp_path / 'my data' / '._train-images-idx3-ubyte').write_text('macOS')
  assert gap(contents('~/my data'), contents(tiny)) == 0


def test_medmnists_layout(tmp_path, tiny, arrays):
  np.savez_compressed(tmp_path / 'd.npz', **as_medmnist(arrays))
  assert gap(contents(tmp_path / 'd.npz'), contents(tiny)) == 0


def test_kuzushiji_49s_layout_with_equal_copies(tmp_path, tiny, arrays):
  write_each(tmp_path, arrays, 'k49-{}-{}.npz')
  write_each(tmp_path / 'backup', arrays, 'K49-{}-{}.NPZ')
  (tmp_path / 'k49_classmap.csv').write_text('index,codepoint,char')
  assert gap(contents(tmp_path), contents(tiny)) == 0


@pytest.mark.parametrize('seed', range(10))
def test_any_spelling_names_arrays_and_files(tmp_path, tiny, arrays, seed):
  rng = random.Random(seed)
  prefix = rng.choice([[], ['k49'], ['test', 'x']])
  synonyms = {'x': ['images', 'imgs'], 'y': ['labels'], 'test': ['t10k']}
  named = {}
  for name, x in arrays.items():
    words = [rng.choice([w, *synonyms.get(w, [])]) for w in name.split('_')]
    rng.shuffle(words)
    spelt = rng.choice('-_').join(prefix + words)
    named[''.join(rng.choice([c, c.upper()]) for c in spelt)] = x

  np.savez(tmp_path / 'all.npz', **named)
  for name, x in named.items():
    np.savez(tmp_path / f'{name}.npz', x)
  for path in tmp_path, tmp_path / 'all.npz':
    assert gap(contents(path), contents(tiny)) == 0


def test_two_arrays_for_one_part_must_be_equal(tmp_path, tiny, arrays):
  path, named = tmp_path / 'd.npz', as_medmnist(arrays)
  np.savez(path, **named, X_train=arrays['x_train'])
  assert gap(contents(path), contents(tiny)) == 0
  np.savez(path, **named, X_train=arrays['x_train'][::-1])
  with pytest.raises(InputError, match='train_images.*X_train.*ambiguous'):
    contents(path)


@pytest.mark.parametrize(
  'other, message',
  [
    ('kmnist-{}-{}.npz', 'k49-train-imgs.*kmnist-train-imgs'),
    ('k49_{}_{}.npz', 'k49-train-imgs.*k49_train_imgs'),
  ],
)
def test_two_files_for_one_part_are_named(tmp_path, arrays, other, message):
  write_each(tmp_path, arrays, 'k49-{}-{}.npz')
  write_each(tmp_path, backwards(arrays), other)
  with pytest.raises(InputError, match=f'{message}.*ambiguous'):
    contents(tmp_path)


@pytest.mark.parametrize('prefix', ['a', 'z'])  # Sorted before k49, and after.
def test_a_stray_file_is_named_with_its_rival(tmp_path, arrays, prefix):
  write_each(tmp_path, arrays, 'k49-{}-{}.npz')
  np.savez(tmp_path / f'{prefix}-test-labels.npz', arrays['y_test'][::-1])
  with pytest.raises(InputError, match='-test-labels.* and .*-test-labels'):
    contents(tmp_path)


def test_parts_of_two_data_sets_are_not_joined(tmp_path, arrays):
  write_each(tmp_path, arrays, 'k49-{}-{}.npz')
  (tmp_path / 'k49-test-imgs.npz').rename(tmp_path / 'kmnist-test-imgs.npz')
  with pytest.raises(InputError, match='k49-train.*kmnist-test.*ambiguous'):
    contents(tmp_path)


def test_kerass_names_and_idx_files_win_as_released(tmp_path, tiny, arrays):
  np.savez(tmp_path / 'd.npz', **arrays, **as_medmnist(backwards(arrays)))
  write_idx(tmp_path, arrays, '{s}-idx{n}-ubyte.gz')
  write_each(tmp_path, backwards(arrays), 'k49-{}-{}.npz')
  for path in tmp_path, tmp_path / 'd.npz':
    assert gap(contents(path), contents(tiny)) == 0


@pytest.mark.parametrize(
  'spoil, message',
  [
    (lambda path: np.savez(path, [1], [2]), 'test-labels.*holds 2 arrays'),
    (lambda path: np.savez(path, [None]), 'test-labels.*Object arrays'),
    (lambda path: np.savez(path, np.zeros(9999)), 'test-labels.*too large'),
    (lambda path: path.write_text('<html>'), 'test-labels.*not an .npz'),
    (lambda path: path.unlink(), 'no file like t10k-labels.*y_test.npz'),
  ],
)
def test_a_bad_file_among_four_is_named(
  tmp_path, arrays, monkeypatch, spoil, message
):
  monkeypatch.setattr(formats, 'MAX_BYTES', arrays['x_train'].nbytes)
  write_each(tmp_path, arrays, 'k49-{}-{}.npz')
  spoil(tmp_path / 'k49-test-labels.npz')
  with pytest.raises(InputError, match=message):
    contents(tmp_path)


@pytest.mark.parametrize(
  'prefix, change',
  [
    ('x', lambda x: x.reshape(-1, 784)),
    ('x', lambda x: x[..., None]),
    ('x', lambda x: x[:, None]),
    ('x', lambda x: x / 255),
    ('x', lambda x: (x / 255).astype('f2')),
    ('x', lambda x: x.astype('>f4')),
    ('x', lambda x: x.astype(int)),
    ('x', np.asfortranarray),
    ('x', lambda x: x / 255 * 1.0000001 - 1e-8),
    ('x', lambda x: x + 1e-4),
    ('y', lambda y: y.astype(float)),
    ('y', lambda y: y[:, None]),
    ('y', lambda y: np.eye(10)[y]),
    ('y', lambda y: np.eye(10, dtype=bool)[y]),
  ],
)
def test_npz_forms(tmp_path, tiny, arrays, prefix, change):
  loaded = contents(write_npz(tmp_path, arrays, prefix, change))
  assert gap(loaded, contents(tiny)) == 0
  assert (loaded[0][0].dtype, loaded[0][1].dtype) == (np.uint8, np.int32)


@pytest.mark.parametrize(
  'prefix, change, message',
  [
    ('y_test', lambda y: y[1:], 'x_test has 21 images but y_test has 20'),
    ('y', lambda y: y.astype(int) - 1, 'label -1, out of range'),
    ('y', lambda y: y + 0.5, 'label 5.5'),
    ('y', lambda y: np.eye(10)[y] / 2, 'one-hot'),
    ('y', lambda y: y.astype(str), 'not numbers'),
    ('y', lambda y: y.astype(object), 'Object arrays cannot be loaded'),
    ('x', lambda x: np.where(x == 255, np.nan, x), 'NaN'),
    ('x_test', lambda x: x[:, :20], r'\(20, 28, 1\). Resize'),
    ('x', lambda x: x.reshape(len(x), -1)[:, 1:], 'height, width'),
    ('x', lambda x: x / 255 / 255, 'divided by 255 twice'),
    ('x', lambda x: x / 127.5 - 1, 'from -1 to 1'),
    ('x', lambda x: x / 200, 'from 0 to 1.275'),
    ('x_test', lambda x: x / 255, 'Scale them alike'),
    ('y_train', lambda y: y * 0 + 3, 'every training label is 3'),
    ('y', lambda y: np.eye(10)[y * 0], 'every training label is 0'),
    ('', lambda x: x[:0], 'one or more'),
  ],
)
def test_wrong_arrays_are_named(tmp_path, arrays, prefix, change, message):
  with pytest.raises(InputError, match=message):
    contents(write_npz(tmp_path, arrays, prefix, change))


@pytest.mark.parametrize(
  'change, message',
  [
    (lambda body: body[:-1], 'truncated'),
    (lambda body: body + b'\0', 'too long'),
    (lambda body: gzip.compress(body)[:-20], 'ended before'),
    (lambda _: b'<html>404</html>', 'no IDX header'),
    (lambda _: b'', 'unpack requires'),
    (lambda b: b[:4] + struct.pack('>I', 2**31) + b[8:], 'limit is 1 GiB'),
  ],
)
def test_damaged_idx_files_are_named(tmp_path, arrays, change, message):
  write_idx(tmp_path, arrays, '{s}-idx{n}-ubyte')
  path = tmp_path / 't10k-images-idx3-ubyte'
  path.write_bytes(change(path.read_bytes()))
  with pytest.raises(InputError, match=f't10k-images.*{message}'):
    contents(tmp_path)


def test_npz_header_that_claims_terabytes(tmp_path):
  header = io.BytesIO()
  np.lib.format.write_array_header_1_0(
    header, {'descr': '<f8', 'fortran_order': False, 'shape': (10**9, 784)}
  )
  with zipfile.ZipFile(tmp_path / 'd.npz', 'w') as archive:
    for name in standardise.PARTS:
      archive.writestr(f'{name}.npy', header.getvalue())
  with pytest.raises(InputError, match='d.npz: (Unable to allocate|EOF)'):
    contents(tmp_path / 'd.npz')


def test_npz_cut_anywhere_is_refused(tmp_path, arrays):
  path = write_npz(tmp_path, arrays, 'x', lambda x: x)
  body = path.read_bytes()
  for end in np.random.default_rng(0).integers(len(body), size=20):
    path.write_bytes(body[:end])
    with pytest.raises(InputError, match='Cannot read .*d.npz'):
      contents(path)


def test_missing_and_ambiguous_data(tmp_path, arrays):
  with pytest.raises(InputError, match='no file like train-images'):
    contents(tmp_path)
  with pytest.raises(InputError, match="'minst' is neither.*mnist"):
    contents('minst')
  np.savez(tmp_path / 'd.npz', images=arrays['x_train'])
  with pytest.raises(InputError, match='images.npy.*x_train'):
    contents(tmp_path / 'd.npz')
  write_idx(tmp_path / 'MNIST', arrays, '{s}-idx{n}-ubyte')
  write_idx(tmp_path / 'Fashion', backwards(arrays), '{s}-idx{n}-ubyte')
  with pytest.raises(InputError, match='ambiguous'):
    contents(tmp_path)


def test_two_of_emnists_data_sets_are_ambiguous(tmp_path, arrays):
  write_idx(
    tmp_path,
    arrays,
    'emnist-digits-{e}-idx{n}-ubyte.gz',
    'emnist-letters-{e}-idx{n}-ubyte.gz',
  )
  with pytest.raises(InputError, match='digits.*letters.*ambiguous'):
    contents(tmp_path)


@pytest.mark.parametrize('kind', ['csv', 'parquet', 'zip', 'gztar', 'idx'])
def test_other_files_are_told_what_we_read(tmp_path, arrays, kind):
  write_idx(tmp_path / 'idx', arrays, '{s}-idx{n}-ubyte')
  path = tmp_path / f'data.{kind}'
  path.write_bytes(
    {
      'csv': b'label,pixel0\n5,0\n',
      'parquet': b'PAR1\0\0PAR1',
    }.get(kind, idx(arrays['x_train']))
  )
  if kind in ('zip', 'gztar'):
    path = shutil.make_archive(tmp_path / 'data', kind, tmp_path / 'idx')
  with pytest.raises(InputError, match='four IDX files.*Unpack.*a table'):
    contents(path)


def through_the_manuals_recipe(table):
  np.savetxt('digits.csv', table, '%d', ',', header='names')
  blocks = code_blocks('docs/reference.md', 'python')
  [recipe] = [block for block in blocks if 'digits.csv' in block]
  exec(recipe, {})
  return input_pipeline.load('digits.npz')


def test_the_recipe_shuffles_a_table_sorted_by_label(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  labels = np.arange(200) // 20
  train, test = through_the_manuals_recipe(np.outer(labels, [1, 9, 9, 9, 9]))
  assert set(train.labels) == set(range(10))
  assert len(set(test.labels)) > 5
  assert (train.images[:, 0, 0, 0] == 9 * train.labels).all()


def test_a_table_with_its_label_last_is_refused(tmp_path, monkeypatch, arrays):
  monkeypatch.chdir(tmp_path)
  table = np.c_[arrays['x_train'].reshape(40, -1), arrays['y_train']]
  with pytest.raises(InputError, match='label is 0.*wrong column'):
    through_the_manuals_recipe(table)


@pytest.mark.parametrize('name', ['./sample', 'Sample'])
def test_a_folder_may_have_a_built_in_name(
  tmp_path, monkeypatch, tiny, arrays, name
):
  monkeypatch.chdir(tmp_path)
  write_idx(tmp_path / name, arrays, '{s}-idx{n}-ubyte')
  assert gap(contents(name), contents(tiny)) == 0
  assert len(contents('sample')[0][1]) == 6000


@pytest.mark.parametrize('dtype', [np.uint8, np.int64, np.float64])
def test_small_pixels_are_pointed_out(tmp_path, tiny, arrays, capsys, dtype):
  contents(tiny)
  assert not capsys.readouterr().out
  contents(
    write_npz(
      tmp_path, arrays, 'x', lambda x: np.round(x / 255 * 16).astype(dtype)
    )
  )
  assert 'go from 0 to only 16' in capsys.readouterr().out


@pytest.mark.parametrize('axes', [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_colour_images_and_many_classes(tmp_path, axes):
  x = np.random.default_rng(0).integers(256, size=(47, 32, 30, 3), dtype='u1')
  stored, y = x.transpose(axes), np.arange(47)
  np.savez(
    tmp_path / 'd.npz',
    x_train=stored,
    y_train=y,
    x_test=stored,
    y_test=np.eye(47),
  )
  assert gap(contents(tmp_path / 'd.npz'), [(x, y)] * 2) == 0


def test_a_csv_file_is_told_what_to_do(tmp_path):
  (tmp_path / 'digits.csv').write_text('label,pixel\n1,0\n')
  with pytest.raises(InputError, match='not an .npz file.*CSV.*savez') as error:
    contents(tmp_path / 'digits.csv')
  assert 'zip' not in str(error.value).replace('gzipped', '').replace(
    str(tmp_path), ''
  )
