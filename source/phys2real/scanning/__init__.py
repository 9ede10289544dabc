"""From a video or photos to an object folder: frames, cameras, masks, a Gaussian splat, a closed mesh."""
