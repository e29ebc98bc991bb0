from codescout_jax.cli.main import main

main()
