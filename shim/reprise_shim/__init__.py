"""What runs inside the job: launch, relay, and one thin module per scheduler."""
