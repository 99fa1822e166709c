"""The insides of the JAX front end."""
