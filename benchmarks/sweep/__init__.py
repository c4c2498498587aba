"""Every public function, interface and main option, on shapes drawn at random."""
