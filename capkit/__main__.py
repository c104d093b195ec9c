from capkit.cli import main

main()
