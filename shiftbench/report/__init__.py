"""Tables, plots and HTML, made from traces alone."""
