"""Studies: experiments that are data, and that resume, repeat and scale out."""
