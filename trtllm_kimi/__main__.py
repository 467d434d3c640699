"""`python -m trtllm_kimi`."""

import sys

from trtllm_kimi.cli import main

sys.exit(main())
