"""Each kind of pipeline that can be profiled, behind one interface: `base.Source`."""
