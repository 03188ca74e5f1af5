import pytest

from torchmdp import Results


@pytest.fixture
def skip_reports(monkeypatch):
    """Disable `Results.write`, because rendering the plots takes longer than a small run."""
    monkeypatch.setattr(Results, "write", lambda *_: None)
