from meshrun.cli.main import launch

raise SystemExit(launch())
