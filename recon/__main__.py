from recon.app.cli import main

main()
