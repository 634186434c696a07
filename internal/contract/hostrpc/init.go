package hostrpc

// The values of BuildRequest.Init.
const (
	// InitSystemd runs the image's systemd as PID 1. The build fails if the image cannot.
	InitSystemd = "systemd"
	// InitAuto is InitSystemd if the image can run systemd, and otherwise InitNone.
	InitAuto = "auto"
	// InitNone leaves the guest's agent as PID 1.
	InitNone = "none"
)
