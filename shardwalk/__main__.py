from shardwalk.cli.main import main

main()
