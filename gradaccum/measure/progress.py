"""A line that shows what a slow call is doing, to a person who is waiting."""

from collections.abc import Callable, Iterator
import contextlib
import sys

from tqdm import tqdm


@contextlib.contextmanager
def counter(title: str) -> Iterator[Callable[[str], None]]:
  """Yields a function that shows and counts each task as it begins.

  The line shows only on a terminal or in a notebook, and is erased at the end.
  """
  # A notebook has no terminal, and shows standard error as a warning.
  in_notebook = type(sys.stdout).__module__.startswith('ipykernel')
  with tqdm(
    file=sys.stdout if in_notebook else sys.stderr,
    disable=False if in_notebook else None,  # None means: unless a terminal.
    bar_format='{desc} [{elapsed}]',
    leave=False,
  ) as line:

    def announce(task: str) -> None:
      line.update()
      line.set_description_str(f'{title} {line.n}: {task}')

    yield announce
