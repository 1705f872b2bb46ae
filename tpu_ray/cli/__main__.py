from tpu_ray.cli.main import main

main()
