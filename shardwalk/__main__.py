from shardwalk.cli import main

main()
