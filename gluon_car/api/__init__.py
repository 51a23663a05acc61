"""Public functions that combine several packages. `gluon_car` exports them lazily."""
