"""The HTTP/1.1 layer: parses requests and writes responses. It knows no model and no API's error shape."""
