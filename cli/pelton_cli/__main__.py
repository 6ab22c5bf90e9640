import sys

from pelton_cli.main import main

sys.exit(main())
