from gatedffn.cli import main

main()
