"""Translation of a thread into a Responses request, and of Responses events into run events. No I/O happens here."""
