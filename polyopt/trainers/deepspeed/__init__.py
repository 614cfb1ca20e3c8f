"""DeepSpeed's folders: those of ZeRO 1, 2 and 3, and Universal ones."""
