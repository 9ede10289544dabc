"""What is particular to the Franka: its driver, and its USD asset. Its kinematics are in `phys2real.objects.fr3`."""
