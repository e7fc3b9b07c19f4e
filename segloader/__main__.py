from segloader.cli import main

raise SystemExit(main())
