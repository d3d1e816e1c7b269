"""What a model computes and holds, read from one abstract trace. A mesh only divides these figures."""
