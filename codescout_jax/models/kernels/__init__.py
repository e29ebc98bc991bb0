"""The routes that compute attention and the experts' grouped product on each kind of device."""
