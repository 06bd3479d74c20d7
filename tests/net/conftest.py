import pytest

pytest.importorskip("aiohttp", reason="needs the sites extra")
pytest.importorskip("cryptography", reason="needs the sites extra")
