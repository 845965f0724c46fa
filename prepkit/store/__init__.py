"""What prepkit keeps on disk, and how to write it so that a kill leaves nothing half done."""
