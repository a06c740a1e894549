"""What each part of a fused layer is: its sizes, its options, and how ranks split it. None of it imports torch."""
