"""One file for each library whose events drive the timeline. Every patch of another library is here."""
