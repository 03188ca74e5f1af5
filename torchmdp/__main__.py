from torchmdp.experiments.cli import main

raise SystemExit(main())
