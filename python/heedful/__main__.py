import sys

from heedful._cli import main

sys.exit(main())
