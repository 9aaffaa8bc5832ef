from gdsbatch.cli.main import main

main()
