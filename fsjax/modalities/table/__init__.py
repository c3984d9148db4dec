"""Tables: schema inference, and the encoding of each row on its own."""
