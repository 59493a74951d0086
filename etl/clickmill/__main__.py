from clickmill.cli.main import main

main()
