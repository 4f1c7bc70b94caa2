"""The HTTP server behind `thinkroute serve`. Its interface is the command line and the routes."""
