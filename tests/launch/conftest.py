import textwrap

import pytest


@pytest.fixture
def script(tmp_path):
    def write(code, name="my script.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(code))
        return path

    return write
