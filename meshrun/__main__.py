from meshrun.cli.main import main

raise SystemExit(main())
