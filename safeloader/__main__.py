from ._cli.arguments import main

if __name__ == "__main__":
    raise SystemExit(main())
