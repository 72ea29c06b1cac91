"""What a site agent shows of itself: probes, Prometheus metrics and the audit log."""
