package bloomsync

// Status describes a filter's current snapshot, and counts its work.
type Status struct {
	Keys      int       // that the scan found
	Bytes     int       // that the bits take
	Placement Placement // InProcess if Redis could not take them
	Builds    uint64    // snapshots that this process scanned for
	Loads     uint64    // snapshots that it took over from another
}

// Status returns the filter's state and counters.
func (f *Filter) Status() Status {
	status := Status{Placement: f.config.Placement}
	if current := f.current.Load(); current != nil {
		status = Status{Keys: int(current.Keys), Bytes: int(current.Bytes), Placement: current.placement}
	}
	status.Builds, status.Loads = f.builds.Load(), f.loads.Load()
	return status
}
