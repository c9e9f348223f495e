"""What a call did to tensors: its ATen calls as plain data, and their way to the IR."""
