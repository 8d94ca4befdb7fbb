"""What the guards report: spans, metrics and logs. A fault in here never fails a call."""
