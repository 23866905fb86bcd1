from fedaudit.cli.app import main

main()
