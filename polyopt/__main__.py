from polyopt.cli.commands import main

main()
