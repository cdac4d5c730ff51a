from xcrossnet_rec.cli import main

main()
