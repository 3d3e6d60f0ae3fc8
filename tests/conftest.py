import os

import pytest

# As in the command: beside dtmrecon's own threads, those of the linear algebra library only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("support.solids")
