from fedjax_ssp.cli import main

raise SystemExit(main())
