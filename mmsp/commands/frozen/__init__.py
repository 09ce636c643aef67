"""The frozen models that stand beside a policy, such as a teacher. Training loads them, and a plan counts them."""
