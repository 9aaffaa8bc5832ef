from gdsbatch.cli import main

main()
