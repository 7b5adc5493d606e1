"""python main.py [train|eval|predict] --config=configs/ssd.py --workdir=runs/ssd"""

import sys

from jaxdet.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
