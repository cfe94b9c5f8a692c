"""The callbacks for Lightning's Trainer."""
